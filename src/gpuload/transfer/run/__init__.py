"""The one loading loop: `Load` on the caller's thread, and the threads that fetch and place its windows."""
