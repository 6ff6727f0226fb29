// The run's files are packed into the page, so that they can be downloaded where only the page was sent.
"use strict";

function download(name, blob) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(blob);
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

for (const link of document.querySelectorAll("a[data-packed]")) {
  link.addEventListener("click", async (event) => {
    event.preventDefault();
    const packed = new Blob([Uint8Array.from(atob(link.dataset.packed), (letter) => letter.charCodeAt(0))]);
    download(link.download, await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).blob());
  });
}
