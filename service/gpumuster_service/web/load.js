// The form that loads a tensor from files.

import { action } from "./action.js";
import { code, field } from "./parts.js";
import { groupProgram, keywords, literal } from "./snippets.js";
import { groupPath } from "./state.js";

const AS_STORED = "as stored";
const DTYPES = `float32 float16 bfloat16 float64 float8_e4m3fn float8_e5m2 int64 int32 int16 int8
  uint64 uint32 uint16 uint8 bool complex64 complex128`.split(/\s+/);

/** One line is text, and several are a list. Paths and columns may have commas and spaces in their names. */
function oneOrSeveral(typed) {
  const lines = typed
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
  return lines.length > 1 ? lines : lines[0];
}

export function loadForm(group) {
  const name = field("load-name", "New tensor", { initial: "table" });
  const files = field("load-path", "Files, folders, URLs or patterns on the cluster, one on each line", {
    rows: 2,
    class: "wide",
    placeholder: "/data/part-*.parquet",
  });
  const key = field("load-key", "Key, or columns on a line each", { rows: 1, class: "wide", placeholder: "optional" });
  const dtype = field("load-dtype", "Dtype", { choices: [AS_STORED, ...DTYPES] });
  const device = field("load-device", "Device", { choices: ["cpu", "cuda"] });
  const taken = field("load-replace", "If it exists", { choices: ["refuse", "replace"] });
  const paths = oneOrSeveral(files.value);
  const terms = {
    ...(key.value && { key: oneOrSeveral(key.value) }),
    ...(dtype.value !== AS_STORED && { dtype: dtype.value }),
    ...(device.value !== "cpu" && { device: device.value }),
    ...(taken.value === "replace" && { replace: true }),
  };
  const words = [literal(name.value), literal(paths ?? ""), ...keywords(terms)];
  return action(`load ${group.id}`, "Load", {
    fields: [files, key, name, dtype, device, taken],
    method: "PUT",
    path: `${groupPath(group.id)}/tensors/${encodeURIComponent(name.value)}`,
    body: { path: paths ?? "", ...terms },
    python: groupProgram(group, [`print(group.load(${words.join(", ")}))`]),
    fault:
      (!paths && "Name the files to load.") ||
      (!/^\w/.test(name.value) && "Give the tensor a name that starts with a letter or a digit."),
    show: (tensor) => code(`Loaded ${tensor.name}: (${tensor.shape.join(", ")}) ${tensor.dtype}`),
  });
}
