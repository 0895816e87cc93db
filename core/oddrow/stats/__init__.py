"""Statistics on numpy arrays alone: no Arrow, no files, no AWS."""
