// Reads a picture that a person chose, and makes it small enough to store and to send again with every turn.

const MAX_SIDE_PIXELS = 2048;
const MAX_KEPT_BYTES = 2 ** 20; // A file up to this size is sent as it is, if the daemon reads its format.
const KEPT_TYPES = ["image/png", "image/jpeg", "image/webp"];
const JPEG_QUALITY = 0.9;

/** Whether this is a picture's data, and so can be shown without asking any server. */
export const isImageUrl = (url) => typeof url === "string" && /^data:image\/(png|jpeg|webp);base64,/.test(url);

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** Resolves to a `data:` URL, or to null if the browser cannot read the file as a picture. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => null); // which turns a photo upright
  if (!bitmap) return null;
  const scale = Math.min(1, MAX_SIDE_PIXELS / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MAX_KEPT_BYTES && KEPT_TYPES.includes(file.type)) return dataUrlOf(file);

  const canvas = new OffscreenCanvas(...[bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale)));
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return dataUrlOf(await canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY }));
}
