"""What the controller and the agent share: how requests are declared and sent, replies, and the files of a job."""
