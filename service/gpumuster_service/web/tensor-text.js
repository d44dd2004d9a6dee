// A tensor from the service, as text.

const FLOAT32_DIGITS = 7;

/** A float always has a point or an exponent, and no more digits than its dtype has. */
function floatText(value, dtype) {
  if (typeof value === "string") return value; // NaN or an infinity.
  const exact = Number(value.rawJSON ?? value);
  if (Object.is(exact, -0)) return "-0.0";
  const number = /float64|complex128/.test(dtype) ? exact : Number(exact.toPrecision(FLOAT32_DIGITS));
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
