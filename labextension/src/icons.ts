/** The extension's icons. The class `jp-icon3` lets the theme, and our style sheets, colour them. */

import { LabIcon } from '@jupyterlab/ui-components';

import type { Severity } from './diagnostic';

function icon(name: string, path: string): LabIcon {
  const shape = `<path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="${path}"/>`;
  return new LabIcon({
    name: `nbsafe:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 16 16" aria-hidden="true">${shape}</svg>`
  });
}

const DISC = 'M8 1a7 7 0 1 0 0 14A7 7 0 0 0 8 1z';

/** One box feeding three. */
export const portableIcon = icon(
  'portable',
  'M1 5.5h5v1.9h1.9V2.4H11V1.25h4v3.5h-4V3.6H9.1v3.8H11V6.25h4v3.5h-4V8.6H9.1v3.8H11v-1.15h4v3.5h-4V13.6H7.9v-5H6v1.9H1z'
);

/** Three shapes, so that colour is not the only sign. */
export const severityIcons: Record<Severity, LabIcon> = {
  error: icon(
    'error',
    `${DISC}M5.6 4.5 8 6.9l2.4-2.4 1.1 1.1L9.1 8l2.4 2.4-1.1 1.1L8 9.1l-2.4 2.4-1.1-1.1L6.9 8 4.5 5.6z`
  ),
  warning: icon('warning', 'M8 1 .4 14.5h15.2zM7.2 5.8h1.6v4.4H7.2zM7.2 11.3h1.6v1.6H7.2z'),
  note: icon('note', `${DISC}M7.2 4h1.6v1.6H7.2zM7.2 6.8h1.6V12H7.2z`)
};
