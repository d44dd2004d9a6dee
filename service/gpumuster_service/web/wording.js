// Puts the service's messages in the words of the page.

/** The service names a parameter of the SDK where the page has a field. */
const FIELDS = {
  wait: "Seconds to queue",
  gpus_per_rank: "GPUs for each rank",
  memory_per_rank: "GiB for each rank",
  priority: "Priority",
  idle_timeout: "Idle timeout in seconds",
  command: "Command",
  retries: "Retries",
  working_dir: "Folder on the nodes",
  max_gpus: "Quota of GPUs",
  max_priority: "Highest priority",
  key: "Key",
  dtype: "Dtype",
};
const PHRASES = [
  [/\bpass replace=True/g, 'set "If it exists" to "replace"'],
  [/\buse detach\b/g, 'set "Release after" to "never"'],
  [/\bwhich is its idle_timeout\b/g, "which is its idle timeout"],
  [/^memory_per_rank must be at least 1, but is -?\d+\./, '"GiB for each rank" must be more than 0.'],
  [/(?<=^|\. )timeout(?=: Input )/g, '"Seconds to run"'],
  [/^The token is wrong\. Send "Authorization.*/, "That token is wrong."],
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
