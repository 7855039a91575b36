"""The torch.library ops: one schema each, with its fake and its autograd.

Exported programs name these ops, so a schema may only gain arguments with defaults.
"""
