// The form that gathers rows of a tensor.

import { action } from "./action.js";
import { code, empty, field } from "./parts.js";
import { groupProgram, literal } from "./snippets.js";
import { groupPath } from "./state.js";
import { tensorText } from "./tensor-text.js";

export function gatherForm(group, { tensors }) {
  if (!tensors.length) return empty("There is no tensor to gather from.");
  const name = field("tensor", "Tensor", { choices: tensors.map((tensor) => tensor.name) });
  const typed = field("rows", "Rows", { initial: "0, -1" });
  const rows = typed.value
    .split(/[\s,[\]]+/)
    .filter(Boolean)
    .map(Number);
  return action(`gather ${group.id}`, "Gather rows", {
    fields: [name, typed],
    method: "POST",
    path: `${groupPath(group.id)}/tensors/${name.value}/gather`,
    body: { rows },
    subject: tensors.find((tensor) => tensor.name === name.value),
    python: groupProgram(group, [`print(group.tensor(${literal(name.value)})[${literal(rows)}])`]),
    fault: !rows.every(Number.isSafeInteger) && "Rows are whole numbers, such as 0, 20, -1.",
    show: (reply) => code(tensorText(reply)),
  });
}
