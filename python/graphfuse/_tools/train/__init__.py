"""The machinery behind ``graphfuse train``. Only `settings` imports without the train extra."""
