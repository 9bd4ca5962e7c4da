"""Python loops: tracing them quickly, and rolling them back into scans."""
