"""`load_through`: run a model's own loader on stand-ins, and do its copies as one load. Start at `load.py`.

A *stand-in* is a tensor that has not been read. A copy of one is *pending* from when the loader asks for it until its
bytes have landed. The *guard* sees every torch call of the loader's, and first completes what that call could notice.
A storage with pending copies is *sealed*, so that whatever gets past the guard raises, and never finds old values.
"""
