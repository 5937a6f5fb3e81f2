# The simulated arm at the socket, with the inputs of the paper's Peg Insertion rig: those of
# cup.yaml, and a 360 Hz force sensor in each finger. docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/image_raw
    size: [96, 96]
    count: 2
    spacing_s: 0.2
  pose:
    type: pose
    topic: current_pose
    count: 3
  gripper:
    type: joints
    topic: joint_states
    names: [finger_left]
    scale: 2  # converts one finger's position to the width
  # Both are published in the tool's axes: the labels use their sum.
  finger_left:
    type: wrench
    topic: finger_left/wrench
    count: 32
    spacing_s: 0.0111  # every fourth sample
  finger_right:
    type: wrench
    topic: finger_right/wrench
    count: 32
    spacing_s: 0.0111

arms:
  arm:
    action: compliance
    relative: true
    state: pose
    force: [finger_left, finger_right]
    compliance_labels:
      force_n: [1, 6]
      stiffness_n_per_m: [800, 3000]
      smoothing_s: 0.2
    cross_stiffness_n_per_m: 3000
    controller:
      preset: pose_topic
      topic: target_pose
      stiffness_topic: target_stiffness  # a full matrix, as chronos_msgs/Stiffness
      frame: world
      rate_hz: 100
      actuation_lag_s: 0.08
    gripper:
      state: gripper
      topic: target_gripper
      width_m: [0, 0.108]
    limits:
      workspace_m: {x: [-0.08, 0.08], y: [-0.08, 0.08], z: [0.04, 0.2]}
      speed_m_per_s: 0.15
      stiffness_n_per_m: [800, 3000]
      force_n: 40
