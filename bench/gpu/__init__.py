"""The measurements behind gpu_report.py."""
