// Colours the comments, strings, numbers, keywords and calls of common languages. Others stay plain.

import { node } from "./markdown-inline.js";

const KEYWORDS = `and as assert async await break case catch class const continue def default defer del do done elif else
  end enum esac except export extends false False fi finally fn for from fun func function if impl import in include
  interface is lambda let local match mut namespace new nil None not null or package pass private protected pub public
  raise return self static struct switch then this throw trait true True try use using val var void while with yield`;
const SQL_KEYWORDS = `and as asc by case create delete desc distinct else end from group having in inner insert into is
  join left like limit not null on or order select set table then union update values when where with`;
const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const QUOTES = /"(?:\\.|[^"\\\n])*"|(?<!\w\w)'(?:\\.|[^'\\\n])*'/;

function grammar(comment, string, keywords = KEYWORDS, flags = "g") {
  const kinds = {
    comment: comment.source,
    string: string.source,
    number: /\b\d[\w.]*/.source,
    keyword: `(?<![.\\w])(?:${keywords.split(/\s+/).join("|")})\\b`,
    call: /\b\w+(?=\()/.source,
  };
  return new RegExp(Object.entries(kinds).map(([kind, source]) => `(?<${kind}>${source})`).join("|"), flags);
}

const either = (...patterns) => new RegExp(patterns.map((pattern) => pattern.source).join("|"));
const GRAMMARS = [
  [/^(py|python3?|rb|ruby|r|sh|bash|zsh|shell|toml|ya?ml|dockerfile)$/i, grammar(/(?<!\S)#.*/, either(/"""[^]*?(?:"""|$)/, QUOTES))],
  [/^([jt]sx?|javascript|typescript|go|jsonc?|php|dart)$/i, grammar(SLASHES, either(/`[^`]*`/, QUOTES))],
  [/^(c|h|cpp|c\+\+|cuda|cs|c#|csharp|java|kotlin|rs|rust|scala|swift|zig)$/i, grammar(SLASHES, /"(?:\\.|[^"\\\n])*"|'\\?.'/)],
  [/^sql$/i, grammar(/--.*/, QUOTES, SQL_KEYWORDS, "gi")],
];

export function highlight(code, language) {
  const pattern = GRAMMARS.find(([names]) => names.test(language))?.[1];
  const nodes = [];
  let at = 0;
  for (const match of pattern ? code.matchAll(pattern) : []) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    nodes.push(code.slice(at, match.index), node("span", [match[0]], { class: kind }));
    at = match.index + match[0].length;
  }
  return [...nodes, code.slice(at)];
}
