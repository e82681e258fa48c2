"""Buckets, web folders and Hub commits, read with ranged requests.

`Prefix` is the store. It pins each object's version and retries. A `Backend`, which is a `Bucket` or a `WebFolder`,
makes the requests through two clients. obstore's signs requests, and is fast enough for weights. Python's own shows a
response's headers, and follows redirects without the user's secrets, which `gate.py` keeps obstore from sending on.
"""

from gpuload.storage.remote.prefix import Prefix

__all__ = ["Prefix"]
