// The form that queues a job: a command with a group of its own, which ends with it.

import { action } from "./action.js";
import { claim, folded, showRequested } from "./claim.js";
import { h } from "./dom.js";
import { field, numberField } from "./parts.js";
import { keywords, literal, program } from "./snippets.js";

const WORD = /(?:[^\s"']|"[^"]*"|'[^']*')+/g;
const QUOTED = /"([^"]*)"|'([^']*)'/g;

/** Spaces part the words, except within quotes. Nothing else has a meaning. Null if a quote is left open. */
function splitWords(line) {
  if (line.replace(WORD, "").trim()) return null;
  return (line.match(WORD) ?? []).map((word) => word.replace(QUOTED, "$1$2"));
}

export function newJobForm(hasGpus) {
  const asked = claim(hasGpus);
  const line = field("job-command", "Command", { rows: 2, class: "wide", placeholder: "python train.py --epochs 3" });
  const wait = numberField("job-wait", "Seconds to queue", "no limit");
  const timeout = numberField("job-timeout", "Seconds to run", "no limit");
  const retries = numberField("job-retries", "Retries", "0");
  const folder = field("job-folder", "Folder on the nodes", { class: "wide", placeholder: "optional" });
  const command = splitWords(line.value);
  const terms = {
    ...asked.body,
    wait: wait.number,
    timeout: timeout.number,
    retries: retries.number,
    working_dir: folder.value || undefined,
  };
  const words = [literal(command), ...keywords(terms)];
  const preview = command?.length ? ["Each rank runs ", h("code", literal(command)), ", with no shell. "] : "";
  return [
    asked.picked,
    action("launch", "Queue job", {
      fields: [line, ...asked.fields, folded([...asked.rare, wait, timeout, retries, folder])],
      method: "POST",
      path: "/v1/jobs",
      body: { command, ...terms },
      python: program([
        ...(folder.value ? ["# Python takes working_dir from this machine, and copies it to nodes that lack it."] : []),
        `job = cluster.launch(${words.join(", ")})`,
        "print(job)",
      ]),
      fault: (!command && "A quote in the command is not closed.") || (!command.length && "Give a command."),
      done: showRequested,
    }),
    h("p.hint.note", preview, "The GPUs are freed when the command ends, and the history has its outcome."),
  ];
}
