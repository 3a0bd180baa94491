"""Hosts' text in a form that no chat or mail program takes for a mention, a link or markup.

Apprise escapes text for a service's format, but Discord formats plain text too, and most services
make links and mentions of it. So the characters that begin those give way to look-alikes.
"""

import re

from apufleet.printing.terminal import cut

_LOOK_ALIKES = {
    "@": "\N{FULLWIDTH COMMERCIAL AT}",
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
    "*": "\N{ASTERISK OPERATOR}",
    "_": "\N{MODIFIER LETTER LOW MACRON}",
    "~": "\N{TILDE OPERATOR}",
    "|": "\N{BROKEN BAR}",
    "#": "\N{FULLWIDTH NUMBER SIGN}",
    "/": "\N{DIVISION SLASH}",
    ".": "\N{ONE DOT LEADER}",
    "?": "\N{FULLWIDTH QUESTION MARK}",
    "&": "\N{FULLWIDTH AMPERSAND}",
    ":": "\N{MODIFIER LETTER COLON}",
    "`": "'",
    "[": "(",
    "]": ")",
}
# An underscore between two letters or digits formats nothing.
_LOOSE_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"
# A workaround's line is to be copied, and these names end in no top-level domain.
_SWITCH = r"\btorch\.backends\.(?:cudnn\.enabled = |cuda\.enable(?:_[a-z]+){1,2}_sdp\()"
_ACTIVE = re.compile(
    "|".join(
        [
            f"({_SWITCH})",
            r"[@<*~|#`\[\]]",
            _LOOSE_UNDERSCORE,
            # But not in the arrow between two versions.
            r"(?<! -)>",
            # A URL, or a command of a bot.
            r"(?<![\w)])/",
            # A domain's name.
            r"(?<=[\w-])\.(?!cpp\b)(?=[^\W\d_]{2,}\b)",
            # The name of an emoji.
            r"(?<![\w:]):(?=[\w+-]+:)",
            # An entity of HTML, which Apprise passes on to Telegram as it is.
            r"&(?=[#\w])",
            # An encoded word in a mail's header.
            r"(?<==)\?",
        ]
    )
)


def plain(text: str, room: int) -> str:
    """Return one line of at most this many characters."""
    # A combining mark takes no room on a terminal.
    return _ACTIVE.sub(_look_alike, cut(text[: room + 1], room)[:room])


def name(host: str) -> str:
    """Return a host's name, whose few characters were checked when it joined. Its dots stay."""
    return re.sub(_LOOSE_UNDERSCORE, _look_alike, host)


def _look_alike(match: re.Match[str]) -> str:
    return match[0] if match.lastindex else _LOOK_ALIKES[match[0]]
