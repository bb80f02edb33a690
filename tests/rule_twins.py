"""Plain Python twins of the text rules' kernels, written from docs/rules.md."""

import re
from collections import Counter
from itertools import pairwise

import regex

from corpus_cli.stages.filter.rules.characters import MARKS, NOT_CONTENT, QUOTES
from corpus_cli.stages.filter.rules.split_kernels import UNITS, WHOLE_WORDS
from corpus_cli.stages.filter.rules.table import LINE_RULES
from corpus_cli.stages.filter.rules.word_kernels import MAX_RUN

QUOTE, MARK = regex.escape(QUOTES), regex.escape(QUOTES + MARKS)
LOWER, UPPER = r"\p{Ll}\p{Lt}\p{Lm}\p{Lo}", r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}"
ENDERS = r"\p{Sentence_Terminal}\u17d6\u17d9\u17da"
ENDER = regex.compile(f"[{ENDERS}]")
CONTENT = regex.compile(f"[^{ENDERS}{regex.escape(NOT_CONTENT)}]")
PREFIX = regex.compile(rf"[{MARK}§%=–—\p{{So}}\p{{Sc}}]|\.\.+|\+(?![0-9])")
SUFFIX = regex.compile(
    rf"""(?x) (?: [{MARK}–—\p{{So}}] | \.\.+ | ['’](?:[sSdm]|re|ve|ll) | (?<=.)n['’]t
    | (?<=[0-9]) (?:[+%\p{{Sc}}] | {"|".join(UNITS)})
    | (?<=[{LOWER}{MARK}0-9%+|²-] | [{UPPER}]{{2}}) \. ) \Z"""
)
INFIX = regex.compile(
    rf"""(?x) \.\.+ | […\p{{So}}] | (?<=[0-9]) [-+*^] (?=[0-9-]) | (?<=[{LOWER}{QUOTE}]) \. (?=[{UPPER}{QUOTE}])
    | (?<=\p{{L}}) , (?=\p{{L}}) | (?<=[\p{{L}}0-9]) (?:-{{1,3}} | [~–—:<>=/]) (?=\p{{L}})"""
)
ADDRESS = regex.compile(
    rf"(?:[^/?#]*://)*+(?:[^/?#]*@)?[\p{{L}}0-9._-]*[\p{{L}}0-9]\.[{LOWER}]{{2,}}(?::[0-9]+)?(?:[/?#].*)?"
)
CITATION = regex.compile(r"\[(?:\d*|edit|citation needed)\]")
POLICY = re.compile("terms of use|privacy policy|cookie policy|uses cookies|use of cookies|use cookies", re.I | re.A)


def split(run):
    before, after = [], []
    while len(run) > 1 and run not in WHOLE_WORDS:
        if prefix := PREFIX.match(run):
            before, run = [*before, prefix[0]], run[prefix.end() :]
        elif suffix := SUFFIX.search(run):
            after, run = [suffix[0], *after], run[: suffix.start()]
        else:
            if not ADDRESS.fullmatch(run):
                borders = [0, *(border for infix in INFIX.finditer(run) for border in infix.span())]
                before, run = before + [run[a:b] for a, b in pairwise(borders)], run[borders[-1] :]
            break
    return [word for word in (*before, run, *after) if word]


def words_of(text):
    return [word for run in text.split() for i in range(0, len(run), MAX_RUN) for word in split(run[i : i + MAX_RUN])]


def sentences_in(line):
    kinds = ["." if ENDER.fullmatch(w) else "," if regex.fullmatch(r"\p{P}+", w) else "w" for w in words_of(line)]
    return bool(kinds) + len(re.findall(r"\.,*w", "".join(kinds)))


def ratio(part, whole):
    return part / whole if whole else 0.0


def repeats(pieces):
    return [piece for piece, times in Counter(pieces).items() for _ in range(times - 1)]


def chars_in(pieces):
    return sum(map(len, pieces))


def top_ngram_chars(words, n):
    counts = Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))
    return sum(len(" ".join(ngram)) * times for ngram, times in counts.most_common(1))


def repeated_ngram_chars(words, n):
    seen, chars, i = set(), 0, 0
    while len(ngram := tuple(words[i : i + n])) == n:
        chars, i = (chars + chars_in(ngram), i + n) if ngram in seen else (chars, i + 1)
        seen.add(ngram)
    return chars


def gopher(text, stop_words):
    words, lines = words_of(text), [line.strip() for line in text.splitlines()]
    content = [word for word in words if CONTENT.search(word)]
    found = {"chars": len(text)}
    for name, pieces in (("para", re.split("\n\n+", text.strip())), ("line", re.split("\n+", text))):
        found[f"dup_{name}_frac"] = len(repeats(pieces)) / len(pieces)
        found[f"dup_{name}_char_frac"] = ratio(chars_in(repeats(pieces)), len(text))
    return found | {
        **{f"top_{n}_gram_frac": ratio(top_ngram_chars(words, n), len(text)) for n in (2, 3, 4)},
        **{f"dup_{n}_gram_frac": ratio(repeated_ngram_chars(words, n), len(text)) for n in range(5, 11)},
        "content_words": len(content),
        "mean_word_length": ratio(chars_in(content), len(content)),
        "hash_ratio": ratio(text.count("#"), len(words)),
        "ellipsis_ratio": ratio(text.count("...") + text.count("…"), len(words)),
        "bullet_line_frac": ratio(sum(line.startswith(("•", "-")) for line in lines), len(lines)),
        "ellipsis_line_frac": ratio(sum(line.endswith(("...", "…")) for line in lines), len(lines)),
        "alpha_word_frac": ratio(sum(bool(regex.search(r"\p{L}", word)) for word in words), len(words)),
        "stop_words": len(set(words) & set(stop_words)),
    }


def c4(text, on):
    """The measures, the edited text and the cuts."""
    kept, cuts, lorem_ipsum, curly = [], [], 0, 0
    for whole in map(str.strip, text.splitlines()):
        citations = CITATION.findall(whole) if "citation" in on else []
        line = CITATION.sub("", whole) if citations else whole
        fired = {
            "too_long_word": any(len(run) > on.get("too_long_word", 0) for run in whole.split()),
            "no_terminal_punc": not line.endswith(tuple(".?!\"'")) or line.endswith("..."),
            "too_few_words": len(whole.split()) < on.get("too_few_words", 0),
            "javascript": b"javascript" in line.encode().lower(),
            "policy": POLICY.search(line),
        }
        rule = next((name for name, fires in fired.items() if fires and name in on), None)
        lorem_ipsum += rule in (None, "javascript", "policy") and b"lorem ipsum" in line.encode().lower()
        curly += rule in (None, "policy") and "{" in line
        if not rule:
            kept.append(line)
            cuts += [(citation, "citation") for citation in citations]
        elif whole:
            cuts.append((whole, rule))
    found = {"lorem_ipsum_lines": lorem_ipsum, "curly_bracket_lines": curly, "sentences": sum(map(sentences_in, kept))}
    found |= {f"cut_{name}": sum(rule == name for _, rule in cuts) for name in LINE_RULES}
    return found, "\n".join(kept).strip(), cuts


def fineweb(text):
    lines = [line for line in text.split("\n") if line.strip()]
    return {
        "kept_lines": len(lines),
        "line_punct_ratio": ratio(sum(bool(ENDER.match(line[-1])) for line in lines), len(lines)),
        "short_line_ratio": ratio(sum(len(line) <= 30 for line in lines), len(lines)),
        "char_dup_ratio": ratio(chars_in(repeats(lines)), len(text.replace("\n", ""))),
        "list_ratio": ratio(text.count("\n"), len(words_of(text))),
    }


def measure(text, measuring):
    """A document's measures, its edited text and its cuts."""
    found, edited, cuts = c4(text, dict(measuring.line_rules)) if "c4" in measuring.families else ({}, text, [])
    found |= gopher(text, measuring.stop_words) if "gopher" in measuring.families else {}
    found |= fineweb(edited) if "fineweb" in measuring.families else {}
    return found, edited, cuts
