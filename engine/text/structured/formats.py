"""The string `format` values that pydantic and zod put in schemas.

PATTERNS has the regexes that the grammar enforces while decoding, and CHECKS has functions that validate the finished
output. A format for which zod adds its own `pattern` to the schema needs neither. JSON Schema's standard formats need
no entry in CHECKS, because jsonschema_rs validates them.
"""

import base64
import functools
import ipaddress
import json
import re
import zoneinfo
from collections.abc import Callable

from chairlift.engine.text.structured.schemas import Node

LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"({YEAR}-{MONTH_AND_DAY}|{LEAP_YEAR}-02-29)"
TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
HEX = "[0-9a-fA-F]"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{OCTET}(\.{OCTET}){{3}}"
IPV4_WITH_PREFIX = f"{IPV4}(/(3[0-2]|[12]?[0-9]))?"
DOMAIN_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
EMAIL = rf"[A-Za-z0-9_+'-]+(\.[A-Za-z0-9_+'-]+)*@({DOMAIN_LABEL}\.)+[A-Za-z]{{2,63}}"
URL_SAFE = "[A-Za-z0-9_-]"


def ipv6_groups(limit: int) -> str:
    """A pattern for up to `limit` groups of an address, with colons between them."""
    return f"({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{limit - 1}}})?" if limit else ""


SHORTENED_IPV6 = "|".join(f"{ipv6_groups(before)}::{ipv6_groups(7 - before)}" for before in range(8))
IPV6 = f"({HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}|{SHORTENED_IPV6})"
IPV6_WITH_PREFIX = f"{IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def padded_base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


UUID_PATTERNS = {
    f"uuid{version}": f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89abAB]{HEX}{{3}}-{HEX}{{12}}"
    for version in range(1, 9)
}
PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    **UUID_PATTERNS,
    "email": EMAIL,
    "name-email": f"{EMAIL}|[A-Za-z0-9 _'-]+ <{EMAIL}>",
    "ipv4": IPV4,
    "ipv6": IPV6,
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    "ipv4interface": IPV4_WITH_PREFIX,
    "ipv4network": IPV4_WITH_PREFIX,
    "ipv6interface": IPV6_WITH_PREFIX,
    "ipv6network": IPV6_WITH_PREFIX,
    "ipvanyinterface": f"{IPV4_WITH_PREFIX}|{IPV6_WITH_PREFIX}",
    "ipvanynetwork": f"{IPV4_WITH_PREFIX}|{IPV6_WITH_PREFIX}",
    "base64": padded_base64("[A-Za-z0-9+/]"),
    "base64url": padded_base64(URL_SAFE),
    "fraction": r"-?[0-9]{1,99}(/[1-9][0-9]{0,98}|\.[0-9]{1,99})?",
    "multi-host-uri": "[a-z][a-z0-9+.-]*://[!#-~]+",
    "color": rf"#({HEX}{{3,4}}|{HEX}{{6}}|{HEX}{{8}})|rgb\({OCTET}, ?{OCTET}, ?{OCTET}\)",
    "jwt": rf"{URL_SAFE}+\.{URL_SAFE}+\.{URL_SAFE}*",
}


def format_pattern(node: Node) -> str | None:
    """The regex for this schema's `format`, or None. zod 3 names the base64 format in `contentEncoding` instead."""
    return PATTERNS.get(node.get("format") or node.get("contentEncoding") or "")


def check_by_parsing(parse: Callable[[str], object]) -> Callable[[str], bool]:
    def check(text: str) -> bool:
        try:
            parse(text)
        except (ValueError, RecursionError):
            return False
        return True

    return check


def check_by_pattern(pattern: str) -> Callable[[str], bool]:
    return lambda text: re.fullmatch(pattern, text) is not None


time_zones = functools.cache(zoneinfo.available_timezones)


def is_time_zone(text: str) -> bool:
    """On a machine with no database of time zones, any name passes."""
    return text in time_zones() or not time_zones()


def is_jwt(text: str) -> bool:
    """Three parts, of which the first is a JSON header that names an algorithm."""
    try:
        header, _, _ = text.split(".")
        return "alg" in dict(json.loads(base64.urlsafe_b64decode(header + "==")))
    except (ValueError, TypeError, RecursionError):
        return False


def is_card_number(text: str) -> bool:
    """Luhn's checksum."""
    digits = [int(digit) for digit in reversed(re.findall("[0-9]", text))]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def is_iban(text: str) -> bool:
    """An IBAN is 1 modulo 97, once its first four characters move to the end and letters are read as 10 to 35."""
    if not re.fullmatch("[A-Z0-9]{15,34}", text):
        return False
    return int("".join(str(int(character, 36)) for character in text[4:] + text[:4])) % 97 == 1


CHECKS: dict[str, Callable[[str], bool]] = {
    **{name: check_by_pattern(PATTERNS[name]) for name in (*UUID_PATTERNS, "base64", "fraction", "multi-host-uri")},
    "name-email": check_by_pattern(rf"{EMAIL}|[^<>]*<{EMAIL}>"),
    "base64url": check_by_pattern(f"{URL_SAFE}*={{0,2}}"),  # pydantic needs the padding, and zod forbids it.
    "ipvanyaddress": check_by_parsing(ipaddress.ip_address),
    "ipv4interface": check_by_parsing(ipaddress.IPv4Interface),
    "ipv4network": check_by_parsing(ipaddress.IPv4Network),
    "ipv6interface": check_by_parsing(ipaddress.IPv6Interface),
    "ipv6network": check_by_parsing(ipaddress.IPv6Network),
    "ipvanyinterface": check_by_parsing(ipaddress.ip_interface),
    "ipvanynetwork": check_by_parsing(ipaddress.ip_network),
    "json-string": check_by_parsing(json.loads),
    "json_string": check_by_parsing(json.loads),
    "zoneinfo": is_time_zone,
    "jwt": is_jwt,
    "credit_card": is_card_number,
    "iban": is_iban,
}
