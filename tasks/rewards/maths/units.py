r"""Tell a value from the unit that follows it, as in `6 cm^2`, `18 \text{ eggs}` or `2.5 million`."""

import re
from collections import Counter

Unit = frozenset[tuple[str, int]]  # each known unit with its power; empty where there is none, or an unknown one
PERCENT: Unit = frozenset({("%", 1)})
DOLLARS: Unit = frozenset({("$", 1)})
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# Each unit's symbol, and its other spellings in the singular.
_SPELLINGS = (
    "% percent pct, $ dollar usd, € euro, £, cent, ° degree deg, rad radian, am, pm, "
    "nm nanometer, μm micron, mm millimeter millimetre, cm centimeter centimetre, m meter metre, "
    "km kilometer kilometre, in inch inches, ft foot feet, yd yard, mi mile, pc parsec, au, acre, ha hectare, "
    "mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne, mol mole, "
    "ml mL milliliter millilitre, L liter litre, gal gallon, qt quart, cc, "
    "ns, ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "N newton, kN, J joule, kJ, erg, eV, keV, MeV, GeV, W watt, kW, kWh, V volt, mV, A ampere, mA, Ω ohm, "
    "Hz hertz, kHz, MHz, GHz, Pa pascal, kPa, MPa, atm, dB, K kelvin, C celsius, F fahrenheit"
)
_SYMBOLS = {name: names.split()[0] for names in _SPELLINGS.split(", ") for name in names.split()}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
# Words that change what a value says, and so are never passed over as its unit.
_MEANINGFUL = re.compile(
    r"^(?:[ie]|or|and|squared|cubed)\b"
    r"|\b(?:not|no|at least|at most|than|factorial|pi|halves|thirds|fourths|fifths|tenths)\b"
)
_TEXT = re.compile(r"\\text\{([^{}]*+)\}")
_VALUE_END = re.compile(r"(?<=[\d})\]])|(?<=\\pi)|(?=\\text\{|[%°])")
_WORD = re.compile(r"(per\b|/)|([^\W\d_]++(?:['-][^\W\d_]++)*+|[%°$€£])(?: ?\^ ?(-?\d))?|[ .,()]")
_NUMERIC = re.compile(r"(?:[a-zA-Z] ?[=<>])?(?:\\[a-z]++|[^a-zA-Z])++")
_LETTER_UNITS = re.compile(r"(?:\d |10\^\{-?\d++\} ?|\.\d++)[a-zA-Z].?$")


def split_unit(text: str) -> tuple[str, Unit]:
    """Return a value, and the unit at its end. A word such as `million` becomes part of the value."""
    for end in _VALUE_END.finditer(text, 1):
        value, tail = text[: end.start()], text[end.start() :]
        words = _plain(tail)
        if not words or _WORD.sub("", words) or not _is_unit(value, tail, words):
            continue
        first, _, rest = words.partition(" ")
        if first.lower() in SCALES:
            name, equals, amount = value.rpartition("=")
            return rf"{name}{equals}({amount.strip()}) \times {SCALES[first.lower()]}", _unit(rest)
        return value.strip(), _unit(words)
    return text, frozenset()


def is_word(letters: str) -> bool:
    """Whether letters that stand together are a word. Otherwise they are a product of variables, as `abc` is."""
    if not letters.isascii():
        return not re.fullmatch("[a-zA-Zα-ωΑ-Ω]+", letters)
    if len(letters) <= 2:
        return letters.lower() in "an as at be by do he if in is it no of on so to up we".split()
    is_in_order = letters.lower() in "abcdefghijklmnopqrstuvwxyz"
    return not (is_in_order or letters.isupper()) and bool(re.search("[aeiou]", letters.lower()))


def symbol_of(word: str) -> str | None:
    """Return the symbol of a known unit. The case of a short one matters, and a longer one may be a plural."""
    if len(word) <= 2 and word not in ("AM", "PM"):
        return _SYMBOLS.get(word)
    return _SYMBOLS.get(word) or _SYMBOLS.get(word.lower()) or _SYMBOLS.get(word.lower().removesuffix("s"))


def _plain(tail: str) -> str:
    """Write what follows a value without LaTeX, as in `m / s^2`."""
    tail = re.sub(r"\^\{(-?\d)\}", r"^\1", tail)
    tail = re.sub(r"(?<=[ck]m)([23])$", r"^\1", tail)
    tail = _TEXT.sub(r" \1", tail).replace(r"\cdot", " ").replace(r"\Omega", "Ω")
    tail = re.sub(r"\\frac\{([^{}]*+)\}\{([^{}]*+)\}", r" \1 / \2", tail)
    tail = re.sub(r"\b([ap])\. ?m\b\.?", r"\1m", re.sub(r"\\mu *", "μ", tail), flags=re.IGNORECASE)
    return " ".join(re.sub(r"\b(?:kph|kmph|kmh)\b", "km/h", re.sub(r"\bmph\b", "mi/h", tail)).split())


def _is_unit(value: str, tail: str, words: str) -> bool:
    r"""Whether a tail is a unit. Outside `\text`, it may be variables: `2m` is a product, and `2 m` a length."""
    if _MEANINGFUL.search(words) or not (words[0].isalpha() or words[0] in "%°$€£("):
        return False
    if value.count("{") != value.count("}") or value.rstrip().endswith(tuple("=+-*/^_(")):
        return False
    if re.match(r" ?(?:\\text\{|\\frac\{\\text|\\mu ?\\text|[%°$€£])", tail):
        return True
    names = [match[2] for match in _WORD.finditer(words) if match[2]]
    if not (_NUMERIC.fullmatch(value) and names) or words[0] == "(":
        return False
    if len(names[0]) > 1:
        is_attached = tail[0] != " "
        return bool(symbol_of(names[0]) or names[0] in _POWERS or (is_word(names[0]) and not is_attached))
    is_one_unit = all(map(symbol_of, names)) and (len(names) == 1 or "/" in words or " per " in words)
    return is_one_unit and bool(_LETTER_UNITS.search(value + tail[:2]))


def _unit(words: str) -> Unit:
    """Read words as known units with their powers, so that `cm^2` and `square centimeters` are the same."""
    words = re.sub(r"(?:°|degrees?) ?(?=[CF]\b|[Cc]elsius|[Ff]ahrenheit)", "", words)
    words = words.replace(" squared", "^2").replace(" cubed", "^3")
    powers: Counter[str] = Counter()
    sign = power = 1
    for divides, word, exponent in _WORD.findall(words):
        if divides:
            sign = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif word:
            symbol = symbol_of(word)
            if symbol is None or (word == "in" and powers):  # as in `18 eggs`, or `5 miles in all`
                break
            powers[symbol] += sign * power * int(exponent or 1)
            power = 1
    return frozenset(powers.items())
