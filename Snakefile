# images:  prepare ▶ statistics ▶ configure ▶ targets ▶ train ▶ predict ▶ tune ▶ segment ▶ score ▶ report
# events:                         targets ▶ configure ▶ train ▶ predict ▶ tune ▶ tabulate ▶ score ▶ report
# both:                                 sums ▶ centre ▶ train ▶ snapshots ▶ report; and on request, preview and export
# halving:                                              train ▶ promote ▶ train ▶ promote ▶ …
# a finished model:                                     adopt ▶ predict ▶ segment; and on request, agglomerate and discard
#
# `snakemake --cores N --configfile FILE` runs it all; `snakemake STAGE --cores N ...` stops after that stage.


include: "workflow/rules/common.smk"
include: "workflow/rules/terminal.smk"
include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/report.smk"


rule all:
    input:
        all_of("report"),


onstart:
    start_session()


onsuccess:
    session.finish()


onerror:
    session.fail(snakemake_logs=log)
