"""Work that stays on the host: files, downloads, retrieval and progress."""
