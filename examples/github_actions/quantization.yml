# Copy to .github/workflows/. The repository has calibwb.toml, and a requirements.txt that installs calibwb.
name: quantization
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  signoff:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: pip install -r requirements.txt

      # The latest study of main is the baseline, and its unchanged steps are skipped.
      - uses: actions/cache/restore@v4
        with:
          path: study
          key: calibwb-${{ github.sha }}
          restore-keys: calibwb-

      - name: Sign off
        run: |
          options=()
          if [ -f study/review/report.json ]; then
            options=(--baseline study)
          fi
          rm -f study/review/summary.md
          calibwb run calibwb.toml "${options[@]}"

      - name: Publish the summary
        id: summary
        if: ${{ !cancelled() }}
        run: |
          if [ -f study/review/summary.md ]; then
            cat study/review/summary.md >> "$GITHUB_STEP_SUMMARY"
            echo "has_verdict=true" >> "$GITHUB_OUTPUT"
          fi

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && steps.summary.outputs.has_verdict }}
        with:
          name: review
          path: study/review

      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && steps.summary.outputs.has_verdict && github.event_name == 'push' }}
        with:
          path: study
          key: calibwb-${{ github.sha }}
