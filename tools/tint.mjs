// Gives each WGSL file in a folder to Tint, through Dawn's `webgpu` package in the current folder. It needs no GPU.
import { readdirSync, readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const { create } = createRequire(join(process.cwd(), "index.js"))("webgpu");
const gpu = create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const device = await (await gpu.requestAdapter()).requestDevice();
const folder = process.argv[2];
const names = readdirSync(folder);
let refused = 0;
for (const name of names) {
  device.pushErrorScope("validation");
  device.createShaderModule({ code: readFileSync(join(folder, name), "utf8") });
  const error = await device.popErrorScope();
  if (error) {
    refused++;
    console.log(`${name}: ${error.message}`);
  }
}
console.log(`Tint accepts ${names.length - refused} of ${names.length} kernels`);
process.exit(refused || !names.length ? 1 : 0);
