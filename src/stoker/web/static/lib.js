import htm from "htm";
import { h } from "preact";

// Everything is drawn through this, which treats every value as text.
export const html = htm.bind(h);
export * from "preact/hooks";
