# nbsafe store format 1, sha256 536814c437da9e9fca8ec1384074cc12c7c4f34b54016917251d5893e974d341
"""Written by nbsafe when a file was saved, so that the file opens without its notebook."""

import xml.dom
import xml.dom.minidom


def parses(text): return xml.dom.minidom.parseString(text).documentElement.tagName
