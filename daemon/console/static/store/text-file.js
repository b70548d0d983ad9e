// Reads a file that a person chose, in whichever encoding their editor saved it.

function encodingOf([first, second]) {
  if (first === 0xff && second === 0xfe) return "utf-16le";
  if (first === 0xfe && second === 0xff) return "utf-16be";
  if (first && second === 0) return "utf-16le"; // with no byte order mark, but starting with an ASCII character
  if (first === 0 && second) return "utf-16be";
  return "utf-8";
}

/** The text of a file in UTF-8, UTF-16 or Windows-1252, with plain line ends. Null if it is not text. */
export async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  let text;
  try {
    text = new TextDecoder(encodingOf(bytes), { fatal: true }).decode(bytes);
  } catch {
    text = new TextDecoder("windows-1252").decode(bytes);
  }
  const isBinary = /[\0-\x06]/.test(text) || text.startsWith("%PDF-");
  return isBinary ? null : text.replaceAll("\r\n", "\n");
}
