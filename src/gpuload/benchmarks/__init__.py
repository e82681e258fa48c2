"""What `gpuload bench` and `gpuload demo` run, and the models that they generate."""
