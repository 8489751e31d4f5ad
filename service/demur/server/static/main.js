import { card } from "./card.js";
import { makePad } from "./pad.js";

const $ = (selector) => document.querySelector(selector);
const quoted = (text) => (/^[\w./:@=-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

let models = [], key = "", lastFiles = [], turn = 0;
const chosen = () => models[$("#model").selectedIndex];
const route = (model, tail) => new URL(`v1/models/${encodeURIComponent(model.name)}/${tail}`, location).href;

async function ask(url, files) {
  const body = files && new FormData();
  files?.forEach((file) => body.append("file", file));
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(url, { method: files ? "POST" : "GET", body, headers });
  $("#key").hidden = response.status !== 401;
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({ error: `The service answered ${response.status}.` }));
  throw new Error(reply.error);
}

async function answered(model, files) {
  const url = route(model, "predict"), name = files.map((file) => file.name).join(" + ");
  const parts = files.map((file) => `-F ${quoted(`file=@${/[;,]/.test(file.name) ? `"${file.name}"` : file.name}`)}`);
  const curl = ["curl", ...(key ? ['-H "Authorization: Bearer $KEY"'] : []), ...parts, quoted(url)].join(" ");
  try {
    const query = model.options.includes("spread") ? "?spread=true" : "";
    const answer = await (await ask(url + query, files)).json();
    const picture = await ask(route(model, "input"), files.slice(0, 1)).then((reply) => reply.blob(), () => null);
    return card({ name, curl, answer, picture, model });
  } catch (error) {
    return card({ name, curl, error: error.message });
  }
}

async function classify(files) {
  const model = chosen(), own = ++turn;
  if (!model || !files.length) return;
  lastFiles = files;
  for (let start = 0; start < files.length; start += model.input.frames) {
    const article = await answered(model, files.slice(start, start + model.input.frames));
    if (own !== turn) return; // Something newer has been asked.
    if (start === 0) $("#answers").replaceChildren();
    $("#answers").append(article);
    // On a narrow screen the answer is out of sight, but a drawing may not be finished.
    if (start === 0 && files[0].name !== "drawing.png") article.scrollIntoView({ block: "nearest" });
  }
}

function showModel() {
  const { labels, input } = chosen();
  $("#digits").hidden = !(labels.join("") === "0123456789" && input.height === 28 && input.width === 28);
  $("#report").href = route(chosen(), "report");
  classify(lastFiles);
}

async function listModels() {
  try {
    ({ models } = await (await ask("v1/models")).json());
    $("#model").replaceChildren(...models.map((model) => new Option(model.name)));
    $(".empty")?.replaceChildren("Answers appear here.");
    showModel();
  } catch (error) {
    $(".empty")?.replaceChildren(error.message);
  }
}

$("#model").onchange = showModel;
$("#key").onsubmit = (event) => {
  event.preventDefault();
  key = $("#key input").value.trim();
  listModels();
};
// A link cannot carry the key.
$("#report").onclick = async (event) => {
  if (!key) return;
  event.preventDefault();
  try {
    const report = URL.createObjectURL(await (await ask(event.target.href)).blob());
    Object.assign(document.createElement("a"), { href: report, download: "report.html" }).click();
  } catch (error) {
    $("#answers").prepend(card({ name: "The report", error: error.message }));
  }
};
$("#pick").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  classify([...target.files]);
  target.value = "";
};
$("#clear").onclick = makePad($("#pad"), (file) => classify([file]));
for (const button of document.querySelectorAll("#samples button")) {
  const name = button.dataset.file;
  button.onclick = async () => classify([new File([await (await fetch(`samples/${name}`)).blob()], name)]);
}
document.onpaste = (event) => classify([...event.clipboardData.files]);
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") classify([...event.dataTransfer.files]);
};
listModels();
