import js from '@eslint/js';
import ts from 'typescript-eslint';

export default ts.config(js.configs.recommended, ts.configs.recommendedTypeChecked, {
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    // Lumino's signals take a method and its `this` separately.
    '@typescript-eslint/unbound-method': 'off',
    // What a diagnostic says may come from a stranger's notebook.
    'no-restricted-properties': [
      'error',
      ...['innerHTML', 'outerHTML', 'insertAdjacentHTML'].map(property => ({
        property,
        message: 'Build the DOM from text, with dom.ts.'
      }))
    ]
  }
});
