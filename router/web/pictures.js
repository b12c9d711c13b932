// The pictures that wait to be sent, each under the grid that the server will cut it by.

let attached = [];

const imagePart = (url) => ({ type: "image_url", image_url: { url, detail: byId("detail").value } });

function describeCut({ original, resized, tiles, rows, grid, overview }) {
  const size = ({ width, height }) => `${width}×${height}`;
  const cut = tiles === 1 ? "1 tile" : `${grid.columns}×${grid.rows} tiles`;
  const whole = overview ? " + overview" : "";
  return `${size(original)} → ${size(resized)} · ${cut}${whole} · ${count(rows, "token")}`;
}

async function showGrid(picture) {
  const grid = picture.figure.querySelector(".grid");
  const caption = picture.figure.querySelector("figcaption");
  const asking = callForJson("tokenize", {
    messages: [{ role: "user", content: [imagePart(await picture.url)] }],
  }).then((reply) => reply.images[0], (error) => ({ error }));
  picture.asking = asking;
  const cut = await asking;
  if (picture.asking !== asking) return; // a setting changed meanwhile
  caption.className = cut.error ? "problem" : "";
  caption.textContent = cut.error ? explain(cut.error) : describeCut(cut);
  const { columns, rows } = cut.grid ?? { columns: 1, rows: 0 };
  grid.style.gridTemplateColumns = `repeat(${columns}, 1fr)`;
  grid.replaceChildren(...Array.from({ length: columns * rows }, () => element("span")));
}

function readAsUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    // The server names the fault of a file that cannot be read, as of any other.
    reader.onloadend = () => resolve(reader.result ?? "data:;base64,");
    reader.readAsDataURL(file);
  });
}

function showAttached(pictures) {
  attached = pictures;
  byId("attached").replaceChildren(...pictures.map(({ figure, remove }) => {
    figure.append(remove);
    return figure;
  }));
}

function attach(file) {
  const image = element("img");
  image.alt = file.name;
  const frame = element("div", "frame", image, element("div", "grid"));
  const picture = {
    url: readAsUrl(file),
    figure: element("figure", "", frame, element("figcaption", "", "…")),
    remove: element("button", "", "×"),
  };
  picture.remove.setAttribute("aria-label", `Remove ${file.name}`);
  picture.remove.onclick = () => showAttached(attached.filter((other) => other !== picture));
  picture.url.then((url) => (image.src = url));
  showAttached([...attached, picture]);
  showGrid(picture);
}

function takeAttached() {
  const pictures = attached;
  showAttached([]);
  pictures.forEach(({ remove }) => remove.remove());
  return pictures;
}

function attachFrom(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  [...transfer.files].forEach(attach);
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  [...target.files].forEach(attach);
  target.value = "";
};
for (const id of ["detail", "key"])
  byId(id).addEventListener("change", () => attached.forEach(showGrid));
document.onpaste = (event) => attachFrom(event, event.clipboardData);
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  attachFrom(event, event.dataTransfer);
};
