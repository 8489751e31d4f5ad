// An answer in words and bars. Labels and file names only ever go in as text.
// Every task's answer has a verdict and reasons. Any other field is shown if it is there.

const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};

// Rounding must not turn "nearly sure" into "sure".
function percent(share) {
  if (share > 0.999) return "> 99.9%";
  return share < 0.001 ? "< 0.1%" : `${(100 * share).toFixed(1)}%`;
}

const explanations = {
  unfamiliar: () => "This picture is unlike those that the model knows.",
  ambiguous: (model) => `No class reaches the ${percent(model.thresholds.confidence)} that the model requires.`,
};

function headline({ outlier, decision }) {
  if (outlier) return "Do not trust this answer";
  return decision ? `Accepted: ${decision}` : "Accepted";
}

// Passing the test does not make a picture ordinary: below this, nine familiar ones in ten are less strange.
const UNUSUAL = 0.1;

function explanation({ outlier, reasons, confidence, familiarity, class: guess }, model) {
  if (!outlier && familiarity <= UNUSUAL) {
    return "The picture is unusual, though not enough to be flagged. If it is of something that the model does not know, the answer means nothing.";
  }
  if (!outlier) {
    const sure = confidence === undefined ? "" : `, and the model is ${percent(confidence)} sure`;
    return `Nothing in the picture looks strange${sure}.`;
  }
  const sentences = reasons.map((reason) => explanations[reason](model));
  if (guess) sentences.push(`Its best guess would be “${guess}”.`);
  return sentences.join(" ");
}

function classRow({ class: label, probability, spread: [low, high] }) {
  const bar = element("span", { className: "bar" }), whisker = element("span", { className: "whisker" });
  bar.style.width = `${100 * probability}%`;
  Object.assign(whisker.style, { left: `${100 * low}%`, width: `${100 * (high - low)}%` });
  whisker.hidden = high - low < 0.005;
  const title = `Nine samples in ten lie between ${percent(low)} and ${percent(high)}`;
  return element("tr", {},
    element("th", { scope: "row" }, label),
    element("td", { className: "track", title }, element("div", {}, bar, whisker)),
    element("td", {}, percent(probability)));
}

function intervalRows({ outputs, mean, interval }) {
  if (!interval) return [];
  if (Array.isArray(mean[0])) return [element("tr", {}, element("th", {}, "A dense output: fetch it with format=npz."))];
  return outputs.map((name, index) => {
    const [value, lower, upper] = [mean, interval.lower, interval.upper].map((x) => x[index].toPrecision(3));
    return element("tr", {},
      element("th", { scope: "row" }, name),
      element("td", {}, value),
      element("td", {}, `${percent(interval.coverage)} interval: ${lower} to ${upper}`));
  });
}

export function card({ name, curl = "", error, answer, picture, model }) {
  const article = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
  const write = (selector, text) => { article.querySelector(selector).textContent = text; };
  write(".name", name);
  write("pre", curl);
  if (error) {
    article.className = "failed";
    write("h2", "No answer");
    write(".why", error);
    return article;
  }
  article.className = answer.outlier ? "flagged" : "accepted";
  const classRows = (answer.top ?? []).map(classRow);
  write("h2", headline(answer));
  write(".why", explanation(answer, model));
  write(".facts", [
    classRows.length ? "Whiskers span 90% of the samples." : "",
    `Share of familiar pictures that look this strange: ${percent(answer.familiarity)}.`,
    `Answered in ${answer.latency_ms.total.toFixed(1)} ms.`,
  ].join(" "));
  article.querySelector("table").append(...classRows, ...intervalRows(answer));
  const image = article.querySelector("img");
  image.onload = () => URL.revokeObjectURL(image.src);
  if (picture) image.src = URL.createObjectURL(picture);
  return article;
}
