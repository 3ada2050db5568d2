"""What the papers lack: further analyses, and bridges to other tools."""
