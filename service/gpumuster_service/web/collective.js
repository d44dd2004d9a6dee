// The form that runs a collective.

import { action } from "./action.js";
import { code, field } from "./parts.js";
import { groupProgram, keywords, literal, numbersLiteral } from "./snippets.js";
import { groupPath } from "./state.js";
import { tensorText } from "./tensor-text.js";

const COLLECTIVES = "all_reduce all_gather broadcast reduce gather scatter reduce_scatter all_to_all barrier".split(
  " ",
);
const WITH_ROOT = ["broadcast", "reduce", "gather", "scatter"];
const PARTS_OF_COMPLEX = { complex64: "float32", complex128: "float64" };

export function collectiveForm(group) {
  const kind = field("collective", "Collective", { choices: COLLECTIVES });
  const op = field("op", "Op", { choices: ["sum", "avg", "min", "max", "product"] });
  const root = field("root", "Root", { initial: 0, type: "number", min: 0, max: group.world_size - 1 });
  const typed = field(`inputs-${group.id}`, "One input for each rank, or a tensor's name", {
    initial: JSON.stringify(group.ranks.map((rank) => [rank.rank + 1])),
    class: "wide",
  });
  const into = field("into", "Keep as a tensor named", { placeholder: "optional" });
  const moves = kind.value !== "barrier";
  const terms = {
    ...(kind.value.includes("reduce") && { op: op.value }),
    ...(WITH_ROOT.includes(kind.value) && { root: Number(root.value) }),
    ...(moves && into.value && { into: into.value }),
  };
  const { inputs, fault } = moves ? readInputs(typed.value) : {};
  return action(`collective ${group.id}`, "Run collective", {
    fields: [kind, "op" in terms && op, "root" in terms && root, moves && typed, moves && into],
    method: "POST",
    path: `${groupPath(group.id)}/collectives`,
    body: { collective: kind.value, inputs, ...terms },
    python: inPython(group, kind.value, inputs, terms),
    fault,
    show({ result, results, tensor }) {
      if (result) return code(tensorText(result));
      if (results) return code(results.map((one, rank) => `rank ${rank}: ${tensorText(one)}`).join("\n"));
      return code(tensor ? `Kept as ${tensor.name}.` : "All ranks have arrived.");
    },
  });
}

/** Numbers stay as they were typed. JavaScript would write 1.0 as 1, which the service takes for an integer. */
function readInputs(text) {
  if (!text.startsWith("[")) return text ? { inputs: text } : { fault: "Give the inputs, or a tensor's name." };
  const asTyped = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  let inputs;
  try {
    inputs = JSON.parse(text, asTyped);
  } catch {
    return { fault: 'The inputs are not valid JSON. Write them like [[0.5, 1.0], ["NaN", "-Infinity"]].' };
  }
  const misnamed = inputs.find((input) => input?.dtype && !/^"\w+"$/.test(JSON.stringify(input.dtype)));
  return misnamed ? { fault: `${JSON.stringify(misnamed.dtype)} is not a dtype.` } : { inputs };
}

function inPython(group, kind, inputs, terms) {
  if (inputs === undefined) return groupProgram(group, [`group.${kind}()`]);
  const call = (first) => `print(group.${kind}(${[first, ...keywords(terms)].join(", ")}))`;
  if (typeof inputs === "string") return groupProgram(group, [call(literal(inputs))]);
  const tensors = inputs.map((input) => (input?.data === undefined ? { data: input } : input));
  const dtype = commonDtype(tensors);
  const lines = tensors.map((tensor) => `    ${torchTensor(tensor, tensor.dtype || dtype)},`);
  return groupProgram(group, ["inputs = [", ...lines, "]", call("inputs")], ["torch"]);
}

/** The dtype that the service gives to inputs which name none. The SDK would give each input its own. */
function commonDtype(tensors) {
  const dtypeOf = (value) => {
    if (typeof value === "boolean") return "bool";
    return /^-?\d+$/.test(value?.rawJSON) ? "int64" : "float32";
  };
  const found = new Set(tensors.flatMap(({ data, dtype }) => dtype || [data].flat(Infinity).map(dtypeOf)));
  return ["float32", "int64"].find((dtype) => found.has(dtype)) ?? [...found][0] ?? "float32";
}

function torchTensor({ data, shape }, dtype) {
  const isComplex = Object.hasOwn(PARTS_OF_COMPLEX, dtype);
  const values = `torch.tensor(${numbersLiteral(data)}, dtype=torch.${isComplex ? PARTS_OF_COMPLEX[dtype] : dtype})`;
  const tensor = isComplex ? `torch.view_as_complex(${values})` : values;
  return shape ? `${tensor}.reshape(${literal(shape)})` : tensor;
}
