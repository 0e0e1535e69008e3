"""Grammars that would crash, stall or mislead an engine that trusted llguidance with them."""

import json


def chain_of_refs(links):
    chain = {f"d{link}": {"$ref": f"#/$defs/d{link + 1}"} for link in range(links)}
    return json.dumps({"$defs": chain | {f"d{links}": {"type": "null"}}, "$ref": "#/$defs/d0"})


def optional_keys(count):
    return json.dumps({"type": "object", "properties": {f"k{i}": {} for i in range(count)}})


OVERFLOWS_THE_STACK = chain_of_refs(20_000)
FAILS_AS_IF_FINISHED = '{"$ref": "#"}'
COMPILES_SLOWLY = optional_keys(12_000)
MASKS_SLOWLY = "((a{1000}){1000}){1000}"  # a regex
# These two go wrong only after the first tokens.
FAILS_LATER = 'start: "abc" endless\nendless: endless "d"'
SLOWS_DOWN = "start: x x x x x x\nx: x x | /[a-z ]/ | x x x |"
