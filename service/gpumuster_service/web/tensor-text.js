// A tensor from the service, as text.

/** The shortest decimal that stands for the same float32. Nine digits always do. */
function shortestFloat32(exact) {
  for (let digits = 1; digits < 9; digits++) {
    const rounded = Number(exact.toPrecision(digits));
    if (Math.fround(rounded) === Math.fround(exact)) return rounded;
  }
  return Number(exact.toPrecision(9));
}

/** A float always has a point or an exponent, and no more digits than its dtype has. */
function floatText(value, dtype) {
  if (typeof value === "string") return value; // NaN or an infinity.
  const exact = Number(value.rawJSON ?? value);
  if (Object.is(exact, -0)) return "-0.0";
  const number = /float64|complex128/.test(dtype) ? exact : shortestFloat32(exact);
  if (Math.abs(number) >= 1e16) return number.toExponential();
  return Number.isInteger(number) ? number.toFixed(1) : String(number);
}

/** Nested lists with each row on a line of its own, and then the shape and the dtype. */
export function tensorText({ shape, dtype, data }) {
  const text = (value) => {
    if (Array.isArray(value)) return `[${value.map(text).join(Array.isArray(value[0]) ? ",\n " : ", ")}]`;
    return /float|complex/.test(dtype) ? floatText(value, dtype) : JSON.stringify(value);
  };
  return `${text(data)}  # (${shape.join(", ")}) ${dtype}`;
}
