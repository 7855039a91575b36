"""The commands, their training loop and their file readers. They use only the public interface."""
