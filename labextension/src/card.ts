/** The card that stands for a diagnostic among a cell's outputs. */

import type { Cell } from '@jupyterlab/cells';
import type { Notebook } from '@jupyterlab/notebook';
import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';

import { cellName, findCell, findLocation, reveal, textOf } from './cells';
import { type Diagnostic, MIME_TYPE, plainMessage, readDiagnostic, SEVERITY_LABELS } from './diagnostic';
import { button, element, type Fact, facts, paragraph, prose } from './dom';
import { FixButton } from './fixbutton';
import type { Host } from './host';
import { severityIcons } from './icons';
import type { Standing } from './provenance';

/** What a card says of itself. Only a live one is in colour, and has the button. */
const STATUS: Record<Standing, string> = {
  live: '',
  stale: 'This message did not come from the running kernel, so its cell numbers are out of date. Run the cell again.',
  unconfirmed: 'This message may be from an earlier kernel. That will be known once the running kernel is free.'
};

/** Makes cards for a notebook. Without a host, as in a console, they have no links and no fix. */
export function rendererFactory(host: Host | null): IRenderMime.IRendererFactory {
  return { safe: true, mimeTypes: [MIME_TYPE], defaultRank: 0, createRenderer: () => new Card(host) };
}

/** The first line of a card, which a squiggle's tooltip shows too. */
export function headline({ severity, code, message }: Diagnostic): HTMLElement {
  const node = element(
    'div',
    'nbsafe-headline',
    severityIcons[severity].element({ tag: 'span', className: 'nbsafe-icon' }),
    element('span', 'nbsafe-severity', SEVERITY_LABELS[severity]),
    ' ',
    element('span', 'nbsafe-code', code),
    ' ',
    element('span', 'nbsafe-message', prose(message))
  );
  node.dataset.nbsafeSeverity = severity;
  return node;
}

/** Rewords the cell numbers of an earlier kernel, since `In [2]` is some other cell in this one. */
function asFormer(text: string): string {
  return text.replace(/\bIn \[\d+\]/g, 'the former $&');
}

function withFormerCounts(diagnostic: Diagnostic): Diagnostic {
  const { message, notes, help } = diagnostic;
  return { ...diagnostic, message: asFormer(message), notes: notes.map(asFormer), help: asFormer(help) };
}

class Card extends Widget implements IRenderMime.IRenderer {
  private readonly status = element('div', 'nbsafe-status');
  private fixButton: FixButton | null = null;
  private diagnostic: Diagnostic | null = null;
  private standing: Standing = 'live';

  constructor(private readonly host: Host | null) {
    super();
    this.addClass('nbsafe-output');
    this.status.setAttribute('role', 'status');
    host?.provenance.changed.connect(this.onProvenance, this); // a widget's signals are cleared when it is disposed
  }

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.diagnostic = readDiagnostic(model.data[MIME_TYPE]);
    if (this.diagnostic) {
      this.draw(this.diagnostic);
    } else {
      this.node.replaceChildren(element('pre', 'nbsafe-plain', plainMessage(model.data)));
    }
    return Promise.resolve();
  }

  override dispose(): void {
    this.fixButton?.dispose();
    super.dispose();
  }

  private onProvenance(): void {
    if (this.diagnostic && this.host?.provenance.standingOf(this.diagnostic.id) !== this.standing) {
      this.draw(this.diagnostic);
    }
  }

  private draw(diagnostic: Diagnostic): void {
    this.fixButton?.dispose();
    this.standing = this.host?.provenance.standingOf(diagnostic.id) ?? 'live';
    this.say(STATUS[this.standing]);
    this.node.replaceChildren(this.build(this.standing === 'stale' ? withFormerCounts(diagnostic) : diagnostic));
  }

  private build(diagnostic: Diagnostic): HTMLElement {
    const { severity, code, explanation, hasFix } = diagnostic;
    const card = element('div', 'nbsafe-card', headline(diagnostic), facts(this.rows(diagnostic)));
    card.classList.toggle('nbsafe-stale', this.standing !== 'live');
    card.dataset.nbsafeSeverity = severity;
    card.setAttribute('role', 'group');
    card.setAttribute('aria-label', `nbsafe ${severity} ${code}`);

    const actions = element('div', 'nbsafe-actions', this.status);
    if (this.host && hasFix && this.standing === 'live') {
      this.fixButton = new FixButton(this.host, diagnostic.id, text => this.say(text));
      actions.prepend(this.fixButton.node);
    }
    card.append(actions);
    if (explanation) {
      const summary = element('summary', '', `About ${code}`);
      card.append(element('details', 'nbsafe-explanation', summary, paragraph(explanation)));
    }
    return card;
  }

  private rows({ path, notes, help, location, definedIn }: Diagnostic): Fact[] {
    const rows: Fact[] = [];
    if (path) {
      rows.push(['Path', element('code', 'nbsafe-path', path)]);
    }
    if (location) {
      rows.push(['Where', this.link(location, notebook => findLocation(notebook, location))]);
    }
    if (definedIn.length) {
      const places = definedIn.flatMap(({ name, ...place }, index) => [
        index ? '; ' : '',
        element('code', '', name),
        ' in ',
        this.link(place, notebook => findCell(notebook, place, cell => textOf(cell).includes(name)))
      ]);
      rows.push(['Defined', element('span', '', ...places)]);
    }
    rows.push(...notes.map((note): Fact => ['Note', prose(note)]));
    if (help) {
      rows.push(['Help', prose(help)]);
    }
    return rows;
  }

  /** "In [2], line 1", as a link to that line. The cell is looked for at the click, as it may have moved. */
  private link(
    place: { count: number | null; line: number | null },
    find: (notebook: Notebook) => Cell | undefined
  ): Node | string {
    const name = this.standing === 'stale' ? asFormer(cellName(place.count)) : cellName(place.count);
    const label = place.line ? `${name}, line ${place.line}` : name;
    const notebook = this.host?.panel.content;
    if (!notebook) {
      return label;
    }
    return button('nbsafe-link', label, () => {
      const cell = find(notebook);
      if (cell) {
        void reveal(notebook, cell, place.line);
      } else {
        this.say('That cell is no longer in this notebook.');
      }
    });
  }

  private say(text: string): void {
    this.status.replaceChildren(prose(text));
  }
}
