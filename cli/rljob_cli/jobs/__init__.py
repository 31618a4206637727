"""The commands that act on an existing job, and the views of a job that they use.

`lookup.find_job` turns a JOB argument into a `view.JobView`: a job in a cluster (`in_cluster`), a run folder
(`in_folder`), or the stored run of a job that was deleted (`deleted_job`).
"""
