# nbsafe store format 1, sha256 111c4c4694a1732ecac544e354469bc77d21cdb6e514c87cd48fdafb27817d94
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

GAIN = 2
