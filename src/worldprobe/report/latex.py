"""Any text as ASCII that pdflatex prints as it stands, with no further package and in any font encoding."""

import unicodedata

_SYMBOLS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"$\backslash$",
    "~": r"$\sim$",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    # After the end of a row, either would be read as an argument.
    "[": "{[}",
    "*": "{*}",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{LEFT SINGLE QUOTATION MARK}": "{`}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "{'}",
    "“": "{``}",
    "”": "{''}",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{FRACTION SLASH}": "/",
    "·": r"$\cdot$",
    "°": r"$^\circ$",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    "→": r"$\rightarrow$",
    "←": r"$\leftarrow$",
    "∞": r"$\infty$",
    "∂": r"$\partial$",
    "∇": r"$\nabla$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "Ø": r"\O{}",
    "ł": r"\l{}",
    "Ł": r"\L{}",
    "æ": r"\ae{}",
    "Æ": r"\AE{}",
    "œ": r"\oe{}",
    "Œ": r"\OE{}",
    "\N{LATIN SMALL LETTER DOTLESS I}": r"\i{}",
}
# By the code point of a combining mark: its command in text. The ogonek needs a package, so a cedilla stands in.
_ACCENTS = {0x300: "`", 0x301: "'", 0x302: "^", 0x303: "~", 0x304: "=", 0x306: "u", 0x307: ".", 0x308: '"'}
_ACCENTS |= {0x30A: "r", 0x30B: "H", 0x30C: "v", 0x323: "d", 0x327: "c", 0x328: "c"}
_IN_MATHEMATICS = {"'": "acute", "^": "hat", "~": "tilde", "=": "bar", ".": "dot", '"': "ddot"}
# Greek letters that TeX leaves to the Latin ones that look the same.
_LIKE_LATIN = {"Alpha": "A", "Beta": "B", "Epsilon": "E", "Zeta": "Z", "Eta": "H", "Iota": "I", "Kappa": "K", "Mu": "M"}
_LIKE_LATIN |= {"Nu": "N", "Omicron": "O", "Rho": "P", "Tau": "T", "Chi": "X", "omicron": "o"}
_SCRIPTS = {"<super>": "textsuperscript", "<sub>": "textsubscript"}


def _greek(character: str) -> str | None:
    if not ("\u0391" <= character <= "\u03c9" and character.isalpha()):
        return None
    name = unicodedata.name(character).partition(" LETTER ")[2].replace("LAMDA", "LAMBDA").replace("FINAL ", "VAR")
    name = name.lower() if character.islower() else name.capitalize()
    return _LIKE_LATIN.get(name, f"$\\{name}$")


def _character(character: str) -> str:
    if known := _SYMBOLS.get(character) or _greek(character):
        return known
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    if (plain := unicodedata.normalize("NFKD", character)) != character:
        script = _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0])
        return f"\\{script}{{{escaped(plain)}}}" if script else escaped(plain)
    # pdflatex has no letters for other scripts, and the code point at least tells two names apart.
    return f"$\\langle$U+{ord(character):04X}$\\rangle$"


def _accented(letter: str, accent: str) -> str:
    if letter.startswith("$") and letter.count("$") == 2 and accent in _IN_MATHEMATICS:
        return f"$\\{_IN_MATHEMATICS[accent]}{{{letter.strip('$')}}}$"
    return f"\\{accent}{{{letter}}}"


def escaped(text: str) -> str:
    parts: list[str] = []
    for character in "".join(one if one in _SYMBOLS else unicodedata.normalize("NFD", one) for one in text):
        if parts and (accent := _ACCENTS.get(ord(character))):
            parts[-1] = _accented(parts[-1], accent)
        else:
            # TeX would join two hyphens into a dash, and two apostrophes into a quotation mark.
            is_doubled = character in "-'," and parts[-1:] == [character]
            parts += ["{}", character] if is_doubled else [_character(character)]
    return "".join(parts)
