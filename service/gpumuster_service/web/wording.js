// Puts the service's messages in the words of the page.

/** The service names a parameter of the SDK where the page has a field. */
const FIELDS = {
  wait: "Seconds to queue",
  gpus_per_rank: "GPUs for each rank",
  key: "Key",
  dtype: "Dtype",
};
const PHRASES = [
  [/\bpass replace=True/g, 'set "If it exists" to "replace"'],
  [/\buse detach\b/g, 'set "Release after" to "never"'],
];

const NAMES = Object.keys(FIELDS).join("|");
// Only as a word of its own: the path /data/key=3 is the user's text.
const KEYWORD = new RegExp(`(?<=^|\\s)(Pass )?(${NAMES})=(?:SECONDS(?: to queue)?)?(?=[.,]?(?:\\s|$))`, "g");
const OPENING = new RegExp(`(?<=^|\\. )(${NAMES})(?=: | is )`, "g");

export function inPageWords(message) {
  const renamed = message
    .replace(KEYWORD, (_, pass, name) => `${pass ? "Set " : ""}"${FIELDS[name]}"`)
    .replace(OPENING, (name) => `"${FIELDS[name]}"`);
  return PHRASES.reduce((text, [phrase, words]) => text.replace(phrase, words), renamed);
}
