"""A run's change of cluster.

Whoever finds that a run cannot stay, a task or a person, only notes that in its record: `asking`. The task that trains
or evaluates it then makes the move, in steps that can each be killed and repeated:

1. It stages the run's data on the first cluster that will take it: `arriving`. If none does, the run stays.
2. It stops the job, confirms that it is gone, and stores its checkpoint and files: `leaving`.
3. One write of the record changes the cluster. The next attempt resumes from the store, as any relaunch can.

Only a person can have step 2 left out. The job that may then be alive is `abandoned`.
"""
