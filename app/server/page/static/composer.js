// The draft and its attached files. Both are kept until the server has taken the message.

import { request } from "./api.js";
import { $, announce, element, fitHeight, icon, iconButton } from "./dom.js";
import { onEnterOrEscape } from "./keys.js";
import { clearAlert, reporting, showAlert } from "./problems.js";
import { recall, remember } from "./storage.js";

const MAX_FILE_BYTES = 2 ** 20;
const draft = $("draft");
let files = recall("files", []);
let uploading = null; // Resolves to the reasons why files were refused.

function textChanged() {
  fitHeight(draft);
  $("send").disabled = !draft.value.trim() && !files.length;
  remember("draft", draft.value);
}

function setFiles(list) {
  files = list;
  remember("files", files);
  const chips = files.map((file) => {
    const remove = () => (setFiles(files.filter((other) => other !== file)), draft.focus());
    const name = element("span.line", {}, file.name);
    return element("li", {}, icon("file"), name, iconButton("close", `Remove ${file.name}`, remove));
  });
  $("attachments").replaceChildren(...chips);
  textChanged();
}

async function attach(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} is over the limit of 1 MiB. Attach a part of it.`);
  const bytes = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it is a folder, attach the files in it.`);
  });
  const { text } = await request("POST", `attachments?${new URLSearchParams({ name: file.name })}`, bytes);
  setFiles([...files, { name: file.name, text }]);
  announce(`Attached ${file.name}`);
}

function attachAll(list) {
  const chosen = [...list];
  const all = (async (earlier) => {
    const refusals = (await earlier) ?? [];
    for (const file of chosen) await attach(file).catch((error) => refusals.push(error.message));
    if (refusals.length) showAlert([...new Set(refusals)].join("\n"));
    if (uploading === all) uploading = null;
    return refusals;
  })(uploading);
  uploading = all;
  clearAlert();
  draft.focus();
}

function acceptDrops() {
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  let depth = 0; // Every element on the way reports its own entering and leaving.
  const hint = (value) => ($("drop-hint").hidden = (depth = Math.max(value, 0)) === 0);
  addEventListener("dragenter", (event) => holdsFiles(event) && hint(depth + 1));
  addEventListener("dragleave", () => hint(depth - 1));
  addEventListener("dragover", (event) => holdsFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    hint(0);
    attachAll(event.dataTransfer.files);
  });
}

/** `send({text, files})` resolves to whether the message was taken. */
export function startComposer(send) {
  const submit = reporting(async () => {
    while (uploading) if ((await uploading).length) return; // The question may be about a file that was refused.
    const [text, sent] = [draft.value, files];
    if ($("send").disabled || !(await send({ text: text.trimEnd(), files: sent }))) return;
    if (draft.value.startsWith(text)) draft.value = draft.value.slice(text.length);
    setFiles(files.filter((file) => !sent.includes(file)));
    draft.focus();
  });
  draft.value = recall("draft", "");
  draft.oninput = textChanged;
  onEnterOrEscape(draft, submit);
  $("composer").onsubmit = (event) => (event.preventDefault(), submit());
  $("attach").onclick = () => $("files").click();
  $("files").onchange = ({ target }) => (attachAll(target.files), (target.value = ""));
  addEventListener("resize", () => fitHeight(draft));
  acceptDrops();
  setFiles(files);
}

export function showBusy(busy) {
  if (document.activeElement === $("stop")) draft.focus();
  $("send").hidden = busy;
  $("stop").hidden = !busy;
}
