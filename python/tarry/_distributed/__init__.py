"""Starting several processes, and their process group."""
