"""The allowlist of attribution and captions outside EXIF: in XMP, IPTC, PNG text and comments."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree import ElementTree as xml

_NAMESPACES = {
    "x": "adobe:ns:meta/",
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "cc": "http://creativecommons.org/ns#",
    "GPano": "http://ns.google.com/photos/1.0/panorama/",
}
for _prefix, _uri in _NAMESPACES.items():
    xml.register_namespace(_prefix, _uri)

# The IPTC datasets and the PNG keywords that are kept, each with the XMP property that means the
# same. They pass from one format to another as XMP.
_IPTC = {
    5: "dc:title",
    25: "dc:subject",
    40: "photoshop:Instructions",
    80: "dc:creator",
    85: "photoshop:AuthorsPosition",
    105: "photoshop:Headline",
    110: "photoshop:Credit",
    115: "photoshop:Source",
    116: "dc:rights",
    120: "dc:description",
    122: "photoshop:CaptionWriter",
}
_PNG_KEYWORDS = {
    "Title": "dc:title",
    "Author": "dc:creator",
    "Artist": "dc:creator",
    "Description": "dc:description",
    "Caption": "dc:description",
    "Copyright": "dc:rights",
    "Disclaimer": "xmpRights:UsageTerms",
    "Comment": "exif:UserComment",
}
_PROPERTIES = {
    *_IPTC.values(),
    *_PNG_KEYWORDS.values(),
    *("dc:contributor", "dc:publisher", "tiff:Artist", "tiff:Copyright", "tiff:ImageDescription"),
    *("xmp:CreateDate", "xmp:Rating", "photoshop:DateCreated", "exif:DateTimeOriginal"),
    *("Iptc4xmpCore:CreatorContactInfo", "Iptc4xmpCore:AltTextAccessibility"),
    *("Iptc4xmpCore:ExtDescrAccessibility", "Iptc4xmpExt:DigitalSourceType"),
}
# License terms, and the projection of a panorama.
_KEPT_NAMESPACES = ("xmpRights", "cc", "plus", "GPano")
_LISTS = {"dc:creator": "rdf:Seq", "dc:subject": "rdf:Bag"}
_IPTC_START = b"\x1c\x01\x5a\x00\x03\x1b%G" + b"\x1c\x02\x00\x00\x02\x00\x04"  # UTF-8, version 4.


@dataclasses.dataclass(frozen=True)
class Attribution:
    xmp: bytes = b""  # It also contains the other two fields.
    iptc: bytes = b""
    texts: tuple[tuple[str, str], ...] = ()  # By PNG's keywords.
    is_corrupt: bool = False  # The XMP could not be parsed.


def read_attribution(
    xmp: bytes | str | None, iptc: bytes | None, info: Mapping[Any, Any]
) -> Attribution:
    """Return the allowed fields of `xmp`, `iptc` and Pillow's `info` (PNG text, JPEG comment)."""
    datasets = [
        (number, text) for number, text in _iter_iptc_datasets(iptc or b"") if number in _IPTC
    ]
    texts = {
        key.title(): _decode_text(value)
        for key, value in info.items()
        if isinstance(key, str) and key.title() in _PNG_KEYWORDS and isinstance(value, str | bytes)
    }
    try:
        properties, is_corrupt = _select_properties(xmp) if xmp else {}, False
    except xml.ParseError, ValueError, LookupError:
        properties, is_corrupt = {}, True
    values_by_name: dict[str, list[str]] = {}
    for number, text in datasets:
        values_by_name.setdefault(_IPTC[number], []).append(text)
    for key, text in texts.items():
        values_by_name.setdefault(_PNG_KEYWORDS[key], []).append(text)
    for name, values in values_by_name.items():
        properties.setdefault(_expand_name(name), _make_property(name, values))
    fields = ((number, text.encode()[: 2**15 - 1]) for number, text in datasets)
    records = b"".join(bytes([0x1C, 2, n]) + len(data).to_bytes(2) + data for n, data in fields)
    return Attribution(
        _pack_xmp(list(properties.values())) if properties else b"",
        records and _IPTC_START + records,
        tuple(texts.items()),
        is_corrupt,
    )


def _decode_text(text: str | bytes) -> str:
    if isinstance(text, str):
        return str(text)
    try:
        return text.rstrip(b"\0").decode()
    except UnicodeDecodeError:  # Older programs wrote Windows-1252 without declaring it.
        return text.rstrip(b"\0").decode("cp1252", "replace")


def _iter_iptc_datasets(iptc: bytes) -> Iterator[tuple[int, str]]:
    """Yield the application datasets of `iptc`, which Pillow reads only from JPEG and TIFF."""
    offset = 0
    while len(header := iptc[offset : offset + 5]) == 5 and header[0] == 0x1C:
        start, offset = offset + 5, offset + 5 + int.from_bytes(header[3:])
        if header[1] == 2:
            yield header[2], _decode_text(iptc[start:offset])


def _expand_name(name: str) -> str:
    prefix, local_name = name.split(":")
    return f"{{{_NAMESPACES[prefix]}}}{local_name}"


def _select_properties(xmp: bytes | str) -> dict[str, xml.Element]:
    text = _decode_text(xmp).strip("\0 \r\n\t")
    if "<!DOCTYPE" in text:  # XMP allows none, and its entities could fill the memory.
        raise ValueError
    names = set(map(_expand_name, _PROPERTIES))
    prefixes = tuple(_expand_name(f"{prefix}:") for prefix in _KEPT_NAMESPACES)
    properties: dict[str, xml.Element] = {}
    for rdf in xml.fromstring(text).iter(_expand_name("rdf:RDF")):
        for description in rdf:
            for tag, value in description.items():  # A simple property may be an attribute.
                xml.SubElement(description, tag).text = value
            properties |= {child.tag: child for child in description}
    return {
        tag: child for tag, child in properties.items() if tag in names or tag.startswith(prefixes)
    }


def _make_property(name: str, values: list[str]) -> xml.Element:
    # XML does not allow most control characters.
    values = ["".join(c for c in value if c >= " " or c in "\n\t") for value in values]
    element = xml.Element(_expand_name(name))
    if name.startswith("photoshop:"):
        element.text = "; ".join(values)
    elif name in _LISTS:
        items = xml.SubElement(element, _expand_name(_LISTS[name]))
        for value in values:
            xml.SubElement(items, _expand_name("rdf:li")).text = value
    else:
        languages = xml.SubElement(element, _expand_name("rdf:Alt"))
        default = xml.SubElement(
            languages, _expand_name("rdf:li"), {_expand_name("xml:lang"): "x-default"}
        )
        default.text = "; ".join(values)
    return element


def _pack_xmp(properties: list[xml.Element]) -> bytes:
    root = xml.Element(_expand_name("x:xmpmeta"))
    rdf = xml.SubElement(root, _expand_name("rdf:RDF"))
    xml.SubElement(rdf, _expand_name("rdf:Description"), {_expand_name("rdf:about"): ""}).extend(
        properties
    )
    start = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    return f'{start}{xml.tostring(root, "unicode")}<?xpacket end="w"?>'.encode()
