"""Image files: reading, writing, metadata and resizing."""

# The files that `reading.read_image` opens, in lower case.
IMAGE_SUFFIXES = frozenset(
    {".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".avif", ".heic", ".heif", ".hif"}
    | {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".tga", ".dds"}
)
RAW_SUFFIXES = frozenset(
    {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
)
# Images that it does not open. A directory listing reports them, since a user expects them read.
UNREAD_SUFFIXES = RAW_SUFFIXES | {".jxl", ".psd", ".exr", ".hdr", ".ppm", ".pgm", ".pnm"}
