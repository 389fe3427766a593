name: paddle-trainers performance gate
description: Compares your training job on a pull request with its base, and reports the verdict there.

inputs:
  command:
    description: A shell command that trains and prints the step line. Give this or config.
  config:
    description: A config file of `paddle-trainers finetune`. Give this or command.
  settings:
    description: Flags that change the config, such as `--max_steps 20`.
  name:
    description: The title of the comment, and the name of the artifact.
  base-ref:
    description: The commit to compare with. By default the base of the pull request, merge group or push.
  baseline:
    description: A file of `bench count`. With it, counted work is judged, and nothing is timed.
  tolerance:
    description: The slowdown allowed, 5% by default. With baseline it is the growth allowed, none by default.
  max-seconds:
    description: Start no pair of runs that would end later than this. 1500 by default.
  arguments:
    description: More flags of `bench ab`, or with baseline of `bench count`.
  fail-on-noise:
    description: Whether "too noisy to tell" fails the check (true or false). It is shown either way.
    default: "true"
  comment:
    description: Whether to keep a comment on the pull request (true or false).
    default: "true"
  upload:
    description: Whether to upload the report and the runs' logs as an artifact (true or false).
    default: "true"
  working-directory:
    description: The folder in which the job runs.
    default: .
  token:
    description: The token that writes the comment. The job never sees it.
    default: ${{ github.token }}

outputs:
  verdict:
    description: pass, regression, unclear (too noisy to tell) or error.
    value: ${{ steps.gate.outputs.verdict }}
  ratio:
    description: The candidate's step time over the base's. Empty if nothing was timed.
    value: ${{ steps.gate.outputs.ratio }}
  results:
    description: The folder with report.html, summary.md, junit.xml, comparison.json and the trackers' files.
    value: ${{ steps.gate.outputs.results }}
  artifact-url:
    description: Where the uploaded results are.
    value: ${{ steps.upload.outputs.artifact-url }}
  comment-url:
    description: Where the comment is. Empty if none was written.
    value: ${{ steps.publish.outputs.comment-url }}

runs:
  using: composite
  steps:
    # This step only records the verdict. The last one fails the check.
    - id: gate
      name: Run the gate
      shell: bash
      env:
        GATE_INPUT_COMMAND: ${{ inputs.command }}
        GATE_INPUT_CONFIG: ${{ inputs.config }}
        GATE_INPUT_SETTINGS: ${{ inputs.settings }}
        GATE_INPUT_NAME: ${{ inputs.name }}
        GATE_INPUT_BASE_REF: ${{ inputs.base-ref }}
        GATE_INPUT_BASELINE: ${{ inputs.baseline }}
        GATE_INPUT_TOLERANCE: ${{ inputs.tolerance }}
        GATE_INPUT_MAX_SECONDS: ${{ inputs.max-seconds }}
        GATE_INPUT_ARGUMENTS: ${{ inputs.arguments }}
        GATE_INPUT_FAIL_ON_NOISE: ${{ inputs.fail-on-noise }}
        GATE_INPUT_COMMENT: ${{ inputs.comment }}
        GATE_INPUT_UPLOAD: ${{ inputs.upload }}
        GATE_INPUT_WORKING_DIRECTORY: ${{ inputs.working-directory }}
        GATE_MATRIX: ${{ toJSON(matrix) }}
      run: exec python3 -B "$GITHUB_ACTION_PATH/gate.py"

    - id: upload
      name: Upload the report
      if: ${{ always() && inputs.upload == 'true' && steps.gate.outputs.results != '' }}
      continue-on-error: true
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.gate.outputs.artifact }}
        path: ${{ steps.gate.outputs.results }}
        if-no-files-found: ignore
        overwrite: true

    - id: publish
      name: Publish the verdict
      if: ${{ always() }}
      shell: bash
      env:
        GATE_VERDICT: ${{ steps.gate.outputs.verdict }}
        GATE_RESULTS: ${{ steps.gate.outputs.results }}
        GATE_KEY: ${{ steps.gate.outputs.key }}
        GATE_TITLE: ${{ steps.gate.outputs.title }}
        GATE_ARTIFACT_URL: ${{ steps.upload.outputs.artifact-url }}
        GATE_INPUT_FAIL_ON_NOISE: ${{ inputs.fail-on-noise }}
        GATE_INPUT_COMMENT: ${{ inputs.comment }}
        GATE_INPUT_TOKEN: ${{ inputs.token }}
      run: exec python3 -B "$GITHUB_ACTION_PATH/publish.py"
