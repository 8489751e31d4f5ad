// A pad to draw a digit on. What is sent is framed as MNIST's digits are.

const SIDE = 28, BOX = 20, STROKE = 2.5, DETAIL = 10;
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function trace(canvas, strokes, width, place) {
  const context = canvas.getContext("2d");
  context.fillStyle = "#000";
  context.fillRect(0, 0, canvas.width, canvas.height);
  Object.assign(context, { strokeStyle: "#fff", lineWidth: width, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    context.beginPath();
    for (const point of [stroke[0], ...stroke]) context.lineTo(...place(point));
    context.stroke();
  }
  return context;
}

function blank(side) {
  return Object.assign(document.createElement("canvas"), { width: side, height: side });
}

// The digit fits a 20-pixel box, with its centre of mass in the middle of 28. It is drawn again at
// that size, so that a small drawing does not get a thicker line than a large one.
function framed(strokes) {
  const points = strokes.flat();
  const [across, down] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [left, top] = [Math.min(...across), Math.min(...down)];
  const zoom = (BOX - STROKE) / Math.max(Math.max(...across) - left, Math.max(...down) - top, 1);

  function levels(shiftX, shiftY) {
    const place = ([x, y]) => [((x - left) * zoom + shiftX) * DETAIL, ((y - top) * zoom + shiftY) * DETAIL];
    const side = SIDE * DETAIL;
    const { data } = trace(blank(side), strokes, STROKE * DETAIL, place).getImageData(0, 0, side, side);
    const sums = new Float32Array(SIDE * SIDE);
    for (let at = 0; at < side * side; at++) {
      sums[Math.floor(at / side / DETAIL) * SIDE + Math.floor((at % side) / DETAIL)] += data[4 * at] / DETAIL ** 2;
    }
    return sums;
  }

  const first = levels(STROKE, STROKE);
  const mean = (of) => first.reduce((sum, level, at) => sum + level * of(at), 0) / first.reduce((a, b) => a + b);
  const centre = [mean((at) => at % SIDE), mean((at) => Math.floor(at / SIDE))];
  const image = new ImageData(SIDE, SIDE);
  levels(...centre.map((position) => STROKE + SIDE / 2 - position))
    .forEach((level, at) => image.data.set([level, level, level, 255], 4 * at));
  const canvas = blank(SIDE);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return new Promise((resolve) => canvas.toBlob(resolve));
}

// Returns a function that clears the pad.
export function makePad(canvas, onDrawn) {
  let strokes = [], drawing = false, pen = null;

  function show() {
    const context = trace(canvas, strokes, canvas.width / 14, (point) => point);
    context.fillStyle = "#7aa5f7";
    if (pen) context.fillRect(pen[0] - 8, pen[1] - 8, 16, 16);
  }

  function move(point, begin) {
    if (begin) {
      drawing = true;
      strokes.push([]);
    }
    if (drawing) strokes.at(-1).push(point);
    show();
  }

  async function lift() {
    if (!drawing) return;
    drawing = false;
    onDrawn(new File([await framed(strokes)], "drawing.png"));
  }

  const pointOf = (event) => [event.offsetX, event.offsetY].map((x) => (x * canvas.width) / canvas.clientWidth);
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pen = null;
    move(pointOf(event), true);
  };
  canvas.onpointermove = (event) => drawing && move(pointOf(event));
  canvas.onpointerup = canvas.onpointercancel = lift;
  canvas.onkeydown = (event) => {
    if (event.key !== " " && !(event.key in STEPS)) return;
    event.preventDefault();
    const step = STEPS[event.key] ?? [0, 0];
    pen = (pen ?? [canvas.width / 2, canvas.width / 4])
      .map((x, axis) => Math.min(canvas.width, Math.max(0, x + (step[axis] * canvas.width) / 20)));
    if (event.key === " " && drawing) lift();
    else move(pen, event.key === " ");
  };
  return () => {
    strokes = [];
    drawing = false;
    show();
  };
}
