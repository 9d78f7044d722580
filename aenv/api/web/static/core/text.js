// Makes hostile text safe to read: nothing in it is invisible, or changes the order of the rest.

// Control and format characters (which include those of bidi), and letters that have no shape.
const INVISIBLE = /(?![\n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\u115f\u1160\u3164\uffa0]/gu;
const COLOUR_CODE = /\x1b\[[0-9;]*m/g;
const NAMES = { "\t": "TAB", "\n": "LF", "\r": "CR", "\x1b": "ESC" };

function spellOut(character) {
  const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `‹${NAMES[character] ?? `U+${code}`}›`;
}

export const visible = (text) => text.replace(INVISIBLE, spellOut);

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

/** A name or a label, for a place that has one line. */
export const oneLine = (text, most = 200) => clip(text, most).replace(/[\n\t]/g, spellOut);

/** A program's output without its colours. Other escape sequences stay, and are shown. */
export const plainOutput = (text) => text.replace(COLOUR_CODE, "").replaceAll("\r\n", "\n");
