"""From checkpoints to torch modules. Start at `fill.load_into`.

Three words recur. A *key* is a name in the module's state dict, and a *name* is one in the checkpoint. A *slot* is one
parameter or buffer of the module.
"""
