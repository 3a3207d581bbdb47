// A console line as runs of styled text. Colours are kept, and every other control is dropped.

const ESCAPE = /\x1b(?:\[([0-?]{0,64})[ -/]{0,8}([@-~])|[\]PX^_][^\x07\x1b]{0,4096}(?:\x07|\x1b\\)?|[ -/]{0,8}[0-~])/g;
const UNPRINTABLE = /[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const EFFECTS = {
  1: { fontWeight: 700 }, 2: { opacity: 0.7 }, 3: { fontStyle: "italic" }, 4: { textDecoration: "underline" },
  22: { fontWeight: null, opacity: null }, 23: { fontStyle: null }, 24: { textDecoration: null }, 39: { color: null }, 49: { background: null },
};

function indexed(number) {
  if (number < 16) return `var(--ansi-${number % 8})`;
  if (number > 231) return `rgb(${Array(3).fill(8 + 10 * (number - 232))})`;
  return `rgb(${[36, 6, 1].map((place) => Math.floor((number - 16) / place) % 6).map((level) => level && 55 + 40 * level)})`;
}

function styled(style, parameters) {
  const codes = parameters.split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift(), tens = Math.floor(code / 10), property = tens === 3 || tens === 9 ? "color" : "background";
    // A background is thinned, so that the theme's text stays readable on it.
    const paint = (colour) => ({ ...style, [property]: property === "color" ? colour : `color-mix(in srgb, ${colour} 25%, transparent)` });
    if (code === 0) style = {};
    else if (code in EFFECTS) style = { ...style, ...EFFECTS[code] };
    else if (code === 38 || code === 48) style = paint(codes.shift() === 5 ? indexed(codes.shift()) : `rgb(${codes.splice(0, 3)})`);
    else if ([3, 4, 9, 10].includes(tens) && code % 10 < 8) style = paint(indexed(code % 10));
  }
  return style;
}

export function segmentsOf(text) {
  const segments = [];
  let [style, position] = [{}, 0];
  const add = (end) => end > position && segments.push({ style, text: text.slice(position, end).replace(UNPRINTABLE, "") });
  for (const match of text.matchAll(ESCAPE)) {
    add(match.index);
    position = match.index + match[0].length;
    if (match[2] === "m") style = styled(style, match[1]);
  }
  add(text.length);
  return segments;
}
