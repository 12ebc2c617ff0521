# The last job, and a rule for any stage that has none of its own.
# fmt: off


rule report:
    input: all_of("report")


rule write_report:
    """Read all runs' folders, and write leaderboard.csv, report.html and model/ in results/<name>/."""
    input: needs("report")
    output: marker("report")
    log: log_file("report")
    threads: threads_of("report")
    resources: **resources_of("report")
    conda: ENVIRONMENT
    script: "../scripts/write_report.py"


# A stage that you add runs by these two rules, until you write its own like the one above.
for name in stages_without_rules():

    rule:
        name: name
        input: all_of(name)

    rule:
        name: f"run_{name}"
        input: needs(name)
        output: marker(name)
        log: log_file(name)
        threads: threads_of(name)
        resources: **resources_of(name, gpu=True)
        conda: ENVIRONMENT
        script: "../scripts/any_stage.py"
