"""From checkpoints to any torch module: `match.match_source` checks everything, and then `fill.fill` writes.

Three words recur. A *key* is a name in the module's state dict, and a *name* is one in the checkpoint. A *slot* is one
parameter or buffer of the module.

What transformers, diffusers or PEFT say of a module comes from `integrations/`, as `conventions.Conventions`.
"""
